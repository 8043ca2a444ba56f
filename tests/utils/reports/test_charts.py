import matplotlib
import numpy as np
import pytest

from frcnn.utils.reports.charts import ChartRenderer, Curve

RED = (255, 0, 0)


@pytest.mark.parametrize("point_count", [1, 5])
def test_curve_is_visible_and_does_not_persist_into_the_next_chart(point_count):
    renderer = ChartRenderer("x", "y", 100)
    empty_chart = renderer.render_curves([])
    values = np.linspace(1, 0, point_count)
    pixels = np.asarray(renderer.render_curves([Curve(values, values, RED)]))
    assert (pixels == RED).all(axis=2).any()
    assert renderer.render_curves([]) == empty_chart


def test_rendering_ignores_mathtext_and_preserves_rcparams():
    expected = matplotlib.rcParams.copy()
    ChartRenderer(r"$\invalid{$", r"$\invalid{$", 100).render_curves([])
    assert dict.items(matplotlib.rcParams) == dict.items(expected)  # `RcParams.items` would import pyplot.
