# Surfaces and maps on the fs_LR mesh of 32,492 vertices, as the HCP pipelines write them.
# Copy this file beside your data, then run `torchfos check` and `torchfos fit` on it.

subjects: subjects.csv
id: Subject
label: {column: Gender, positive: F}

# The surfaces under T1w/ keep each person's own shape; those under MNINonLinear/ are warped.
surfaces:
  left: "{id}/T1w/fsaverage_LR32k/{id}.L.midthickness.32k_fs_LR.surf.gii"
  right: "{id}/T1w/fsaverage_LR32k/{id}.R.midthickness.32k_fs_LR.surf.gii"

# One CIFTI file holds both hemispheres, and the medial wall that it omits is excluded.
maps:
  thickness: "{id}/MNINonLinear/fsaverage_LR32k/{id}.thickness.32k_fs_LR.dscalar.nii"
  myelin:
    file: "{id}/MNINonLinear/fsaverage_LR32k/{id}.MyelinMap_BC.32k_fs_LR.dscalar.nii"
    array: 1                  # needed only where a file has several maps: a name or a position

groups: Family_ID             # twins and siblings stay in one fold
output: runs/sex

# For fMRIPrep with --cifti-output, use these instead. Surfaces without `space-fsLR` in their names
# are in native space and do not fit the maps; with only those, use freesurfer.yaml on
# sourcedata/freesurfer.
#
# subjects: participants.tsv
# id: participant_id
# surfaces:
#   left: derivatives/{id}/anat/{id}_hemi-L_space-fsLR_den-32k_midthickness.surf.gii
#   right: derivatives/{id}/anat/{id}_hemi-R_space-fsLR_den-32k_midthickness.surf.gii
# maps:
#   thickness: derivatives/{id}/anat/{id}_space-fsLR_den-91k_thickness.dscalar.nii
