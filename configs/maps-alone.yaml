# Maps on one common mesh. Nothing is registered, so this takes seconds.
subjects: participants.tsv
id: participant_id
label: {column: group, positive: AD, negative: control}

template:
  left: template/L.midthickness.surf.gii
  right: template/R.midthickness.surf.gii
maps:
  thickness:
    left: surf/{id}.L.thickness.shape.gii
    right: surf/{id}.R.thickness.shape.gii
  myelin:
    left: surf/{id}.L.myelin.func.gii
    right: surf/{id}.R.myelin.func.gii
mask:                           # Excludes the medial wall.
  left: template/L.cortex.shape.gii
  right: template/R.cortex.shape.gii

covariates: [age, sex, site]    # Removed within each fold.
groups: family                  # Relatives stay in one fold.
output: runs/maps
