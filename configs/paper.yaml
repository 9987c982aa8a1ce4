# The settings of "Interpretable discriminant analysis for functional data supported on random
# nonlinear domains": midthickness surfaces of 64K vertices in millimeters, with thickness.
subjects: participants.tsv
id: participant_id
label: {column: group, positive: AD, negative: C}

surfaces:
  left: surf/{id}.L.midthickness.32k_fs_LR.surf.gii
  right: surf/{id}.R.midthickness.32k_fs_LR.surf.gii
maps:
  thickness:
    left: surf/{id}.L.thickness.32k_fs_LR.shape.gii
    right: surf/{id}.R.thickness.32k_fs_LR.shape.gii

keep_size: false                # Procrustes removes translation, rotation and size.
kernel:
  widths: [8, 4, 2, 1, 0.5, 0.1]    # The roots of the six variances of Lila et al.
registration:
  regularization: 0.1           # The paper chose its own by eye, and does not state it.
model:
  shape_metric: paper           # Sigma alone; by default the metric is tuned.
  kind: flda                    # Both penalties and epsilon are tuned, on training data only.

# The paper trains on one half of the cohort. To do the same, add a column of `train` and `test`:
# validation: {split: set}

output: runs/paper
