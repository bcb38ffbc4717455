"""What a share does to a Python program that knows nothing of Tranche."""

import sys

import pytest

# As much of JAX 0.4.30 to 0.11 as reads its fraction. tests/gpu has the real one.
JAX = {
    "jaxlib/xla_client.py": """
import os
def generate_pjrt_gpu_plugin_options():
    chosen = [os.getenv(f"XLA{age}_CLIENT_MEM_FRACTION") for age in ("", "_PYTHON")]
    assert not all(chosen), "JAX would run on the CPU"
    return {"memory_fraction": float(each) for each in chosen if each}
""",
    "jax/__init__.py": """
from jaxlib import xla_client
from ._src import xla_bridge
def fraction(): return xla_client.generate_pjrt_gpu_plugin_options().get("memory_fraction")
""",
    "jax/_src/xla_bridge.py": "_backends = {}",
}


@pytest.fixture
def python(machine, tmp_path):
    """Runs a script whose environment has these packages installed."""

    def run(source, packages, *options, env=()):
        for name, text in {**packages, "work/main.py": f"import os\n{source}"}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        # Set after the share is, as an image's start-up script would set them.
        command = ["env", f"PYTHONPATH={tmp_path}", *env, sys.executable, tmp_path / "work/main.py"]
        done = machine.run(*options, *command)
        assert done.stderr == ""
        return done.stdout.strip()

    return run


@pytest.mark.parametrize(
    "share, env, choice, expected",
    [
        ("20Gi", [], "", "0.9"),
        ("4Gi", [], "", "None"),
        ("20Gi", ["XLA_PYTHON_CLIENT_MEM_FRACTION=.5"], "", "0.5"),
        ("20Gi", ["XLA_CLIENT_MEM_FRACTION=.5"], "", "0.5"),
        ("20Gi", [], "os.environ['XLA_CLIENT_MEM_FRACTION'] = '.3'", "0.3"),
        ("20Gi", [], "os.environ.setdefault('XLA_PYTHON_CLIENT_MEM_FRACTION', '.05')", "0.05"),
        ("20Gi", [], "import jax; os.environ['XLA_CLIENT_MEM_FRACTION'] = '.3'", "0.3"),
    ],
)
def test_jax_gets_more_of_a_large_share_unless_the_program_chooses(
    python, share, env, choice, expected
):
    source = f"{choice}\nimport jax\nprint(jax.fraction())"
    assert python(source, JAX, "--memory", share, env=env) == expected


def test_a_child_of_a_program_that_has_started_jax_can_still_choose(python):
    source = "import jax; jax.fraction(); print([n for n in os.environ if n.startswith('XLA')])"
    assert python(source, JAX, "--memory=20Gi") == "[]"


@pytest.mark.parametrize("file", ["tranche/__init__.py", "work/tranche.py"])
@pytest.mark.parametrize("allocator, expected", [("native", "None"), ("shared", "cuda_async")])
def test_another_package_named_tranche_wins_and_the_allocator_still_starts(
    python, file, allocator, expected
):
    source = "import tranche, jax; print(tranche.WHOSE, os.getenv('XLA_PYTHON_CLIENT_ALLOCATOR'))"
    packages = {**JAX, file: "WHOSE = 'theirs'"}
    assert python(source, packages, "--allocator", allocator) == f"theirs {expected}"


def test_a_mere_folder_named_tranche_hides_nothing(python):
    source = "import tranche; print(tranche.FRAMEWORKS[0])"
    assert python(source, {"work/tranche/notes.txt": ""}, "--memory=1Gi") == "cupy"
