"""Triton's interpreter accepts code that its compiler rejects, so the kernels are also compiled."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT

pytest.importorskip("triton")


@pytest.mark.parametrize("compute_capability", [80, 90])
def test_every_kernel_variant_compiles(compute_capability, tmp_path):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(compute_capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output(command, env=environment, text=True)
    variants = {record["hash"]: record for record in map(json.loads, output.splitlines())}.values()
    assert all(variant["cubin_size"] > 0 for variant in variants)

    variant_counts = Counter(variant["kernel"] for variant in variants)
    assert variant_counts == {"_compute_overlap_mask": 1, "_compute_keep_mask": 1, "_compute_epilogue": 14}
    source = "".join(path.read_text("utf-8") for path in (ROOT / "model/backends/cuda").glob("*.py"))
    jit_functions = set(re.findall(r"@triton\.jit.*\ndef (\w+)", source))
    launched_kernels = jit_functions & set(re.findall(r"(\w+)\[", source))  # A launch is `kernel[grid](...)`.
    assert launched_kernels == variant_counts.keys()
