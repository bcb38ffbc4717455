"""torch.compile in a pod, whose Triton has to find the driver by itself and link with it."""

import pytest

from harness.frameworks import framework_pod, load_image, report_of
from harness.images import COMPAT
from support import GIB


def test_a_compiled_training_step_runs_whatever_the_images_cache_lists(needs, team, image):
    needs("torch", "triton", programs=["gcc"])
    images = {"ordinary": image, "compat": load_image("frameworks-compat", compat="470.57.02")}
    team.apply(*(framework_pod(name, "4Gi", of, "compiled_step.py") for name, of in images.items()))
    for name in images:
        report = report_of(team, name)
        cache, (first, *_, last) = report["cache"], report["losses"]
        print(f"{name}: loss {first:.3f} to {last:.3f}, {report['kernels']} Triton kernels")
        listed = [line for line in cache.splitlines() if "libcuda.so" in line]
        assert "libc.so.6" in cache
        assert any(line.endswith("=> /usr/lib/libcuda.so.1") for line in listed)
        assert report["drivers"] and not any(COMPAT in path for path in report["drivers"])
        assert report["kernels"] > 0 and report["total"] == 4 * GIB
        assert first == pytest.approx(report["eager"], rel=1e-3) and last < first / 2
