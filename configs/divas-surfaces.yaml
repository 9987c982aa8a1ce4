# torchfos divas configs/divas-surfaces.yaml
#
# What do the shape of the cortex, its thickness and cognition share? Run `torchfos fit` first.

blocks:
  shape: {run: runs/ad}                       # the block's name selects the shape, or a map
  cortex: {run: runs/ad, field: thickness}    # or `field` does
  cognition: {table: cognition.csv, standardize: true}

subjects: participants.tsv
color_by: group
output: runs/ad-divas
