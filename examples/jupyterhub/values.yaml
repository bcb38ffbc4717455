# Values for JupyterHub's own chart: a profile for each size of share.
singleuser:
  image: {name: quay.io/jupyter/pytorch-notebook, tag: cuda12-2025-08-18}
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
