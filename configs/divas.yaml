# torchfos divas configs/divas.yaml
#
# Five blocks, prepared as in Ackerman et al. 2025. Paths are relative to this file.
# Only `blocks` and `output` are required, and a block can be a bare path: `cognition: scores.csv`.
# docs/divas.md lists every key.

blocks:
  FC:
    matrices: "fc/sub-{id}_run-{run}.csv"   # square matrices; runs are averaged as Fisher z
    groups: regions.csv           # columns `region` and `group`, in the matrices' order
    min_variance: 0.005           # drop near-constant connections
  SC:
    matrices: "sc/sub-{id}.csv"   # one matrix per subject; its upper triangle is kept
    groups: regions.csv
    min_variance: 0.005
  cognition:
    table: cognition.csv          # one row per subject, one column per trait
    standardize: true             # the traits have different units
  use:
    table: substance_use.csv
    standardize: true
    max_missing: 0.5              # drop a trait missing in over half; otherwise impute it
    reverse: [drinking_frequency] # coded so that high values mean less use
    groups: substances.csv        # columns `trait` and `group`; colors the bars
  genetics:
    plink: genotypes.bed          # beside its .bim and .fam; standardized, then converted to PCs
    quality:                      # these are the defaults
      subject_missing: 0.1
      snp_missing: 0.05
      min_maf: 0.05
      min_hwe_p: 1e-6
      max_r2: 0.2
      window: 50

id: participant_id                # the column of ids in every table
subjects: participants.tsv
families: family_id               # fit one member of each family, and validate on a second
color_by: sex                     # colors the histograms of scores
covariates: [age]                 # removed from every block
outcomes: [income]                # tested against every score

xi: 0.5                           # Ackerman et al.'s; the default, 0.382, keeps fewer components
permutations: 99                  # for the null distribution of the ranks
directions_shown: 2               # of each collection, in the report
seed: 0

output: ../runs/divas
