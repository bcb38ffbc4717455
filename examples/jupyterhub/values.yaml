# Values for JupyterHub's own chart: a profile for each size of share. The image needs its own
# CUDA libraries, and no driver.
singleuser:
  profileList:
    - display_name: No GPU
      default: true
    - display_name: Small, 4 GiB of a GPU
      kubespawner_override:
        extra_annotations: {tranche.dev/gpu-memory: 4Gi}
    - display_name: Medium, a quarter of a GPU
      kubespawner_override:
        extra_annotations: {tranche.dev/gpu-memory: 25%}
    - display_name: Large, all of a GPU
      kubespawner_override:
        extra_annotations: {tranche.dev/gpu-memory: 100%}
