# A study for a Slurm cluster with GPUs. On a login node:
#   torchfos fit configs/cluster.yaml     # Checks the files, queues the jobs and returns.
#   torchfos status runs/cluster
subjects: participants.tsv
id: participant_id
label: {column: group, positive: AD}

surfaces:
  left: surf/{id}.L.midthickness.surf.gii
  right: surf/{id}.R.midthickness.surf.gii
maps:
  thickness:
    left: surf/{id}.L.thickness.shape.gii
    right: surf/{id}.R.thickness.shape.gii

output: runs/cluster            # On a file system that all nodes share.

cluster:
  partition: gpu
  gpus: 1                       # For each task. Omit it to register on CPUs.
  cpus: 4
  minutes: 120                  # A task that runs out of time is requeued, and resumes.
  tasks: 20                     # The size of the job array.
  setup:
    - module load cuda          # The KeOps back end needs the CUDA toolkit and g++.
  fit:                          # The statistics need cores, but no GPU.
    partition: cpu
    gpus: 0
    cpus: 16
  # account: my-lab
  # options: {constraint: a100, exclusive: true, mail-type: FAIL}
