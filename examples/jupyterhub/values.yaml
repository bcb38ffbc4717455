# Values for JupyterHub's own Helm chart, which let users choose how much GPU memory their server gets.
# The notebook image needs its own CUDA libraries, but no driver.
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
