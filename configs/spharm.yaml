# Hippocampi from SPHARM-PDM or SlicerSALT, whose vertices correspond between subjects.
# Copy this file beside your data, then run `torchfos check` and `torchfos fit` on it.

subjects: subjects.xlsx
id: id
label: {column: group, positive: patient}

# Each part is one file. Parts are aligned together, so use files that keep their relative
# position (not _ellalign or _procalign), or give a single pattern for a single structure.
surfaces:
  left_hippocampus: Step3_ParaToSPHARMMesh/{id}_left_pp_surf_SPHARM.vtk
  right_hippocampus: Step3_ParaToSPHARMMesh/{id}_right_pp_surf_SPHARM.vtk

# A map can be a point array of the surface files:
# maps:
#   thickness: {array: thickness}

keep_size: true               # atrophy is part of the difference
covariates: [age, site]
categorical: [site]           # sites 1, 2 and 3 are classes, not amounts
output: runs/hippocampus
