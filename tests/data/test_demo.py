from support import run_cli

from frcnn.data.demo import make_demo_dataset


def test_demo_dataset_passes_check(tmp_path, capsys):
    assert len(make_demo_dataset(tmp_path / "demo", seed=0)) == 30
    run_cli("check", voc_data_dir="demo")
    assert "No errors in 230 images, and no warning" in capsys.readouterr().out
