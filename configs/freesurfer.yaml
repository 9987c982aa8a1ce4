# Cortical shape and thickness, straight from recon-all's output. FreeSurfer need not be installed.
#
#   subjects/sub-01/surf/lh.white, lh.pial, lh.sphere.reg, lh.thickness (and rh.*)
#   subjects/sub-01/label/lh.cortex.label (and rh.*)
#
# Copy this file beside your data, then run `torchfos check` and `torchfos fit` on it.

subjects: participants.tsv
id: participant_id
label: {column: diagnosis, positive: AD, negative: CN}

freesurfer:
  folder: subjects            # SUBJECTS_DIR
  subject: "{id}"             # or, for example, "{id}_{session}"
  surface: midthickness       # the mean of white and pial
  maps: [thickness]           # also curv, sulc, pial_lgi, ...
  resolution: 10242           # vertices per hemisphere, here those of fsaverage5

# The medial wall is excluded through each subject's cortex label. Regions for the report's table
# must lie on the chosen mesh:
# atlas:
#   left: fsaverage5/label/lh.aparc.annot
#   right: fsaverage5/label/rh.aparc.annot

covariates: [age, sex]
output: runs/ad
