"""`weights/voc.pt`, and the notebook that uses it. The slow tests download its backbone."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, load_checkpoint_dict, run_cli

from frcnn.config import VOC_DETECTOR_PATH
from frcnn.data.classes import VOC_CLASSES

PHOTO_PATH = ROOT / "examples/photo.jpg"


def test_the_file_is_a_compact_voc_checkpoint_of_at_most_12_mb():
    content = load_checkpoint_dict(VOC_DETECTOR_PATH)
    assert Path(VOC_DETECTOR_PATH).stat().st_size <= 12e6
    assert tuple(content["classes"]) == VOC_CLASSES
    assert "backbone.transformer.pos_embed" in content["omitted_weights"]["names"]


@pytest.mark.slow
def test_predict_and_explain_need_no_checkpoint(capsys):
    Path("voc").mkdir()
    run_cli("predict", PHOTO_PATH)
    [record] = json.loads(Path("predictions/detections.json").read_bytes())
    assert record["labels"] == ["person"]
    assert ", ".join(VOC_CLASSES) in capsys.readouterr().out
    run_cli("explain", PHOTO_PATH)
    assert "person" in Path("explained/index.html").read_text("utf-8")


@pytest.mark.slow
def test_the_notebook_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(result.labels[0], training.map['test'])"))
    NotebookClient(notebook, timeout=600).execute()
    nbformat.write(notebook, "executed.ipynb")
    top_label, fine_tuned_map = notebook.cells[-1].outputs[0].text.split()
    assert top_label == "motorbike"
    assert float(fine_tuned_map) > 0.8
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/jpeg" in output.get("data", {}) for output in outputs) == 8
