"""What the agent's CDI specification gives a pod, beyond CUDA itself."""

from harness.cluster import pod
from harness.frameworks import framework_pod, report_of
from support import GIB


def test_vulkan_egl_and_video_work_in_an_image_with_none_of_the_driver(team, image):
    assert team.get("gpunode", "node1")["status"]["injection"] == "cdi"
    team.apply(framework_pod("graphics", "4Gi", image, "graphics_in_pod.py"))
    report = report_of(team, "graphics")
    print(report)
    assert all(3 * GIB < report[route] <= 4 * GIB for route in ("vulkan", "opengl"))
    assert report["encoder"] and report["decoder"]


def test_a_pod_in_a_user_namespace_is_limited(team):
    team.apply(pod("p", "4Gi", "2Gi", hostUsers=False))
    assert team.held("p") == (2048, 4096)
    assert "out of memory" in team.run_in("p", "gpu-hold", "2Gi").stderr
