"""The name of every file in a run directory. They are part of the format (docs/format.md)."""

# Bookkeeping, in every kind of directory
MARKER_FILE = "torchfos.json"
MANIFEST_FILE = ".results.json"
PROVENANCE_FILE = ".provenance.json"
LOCK_FILE = ".lock"
LEASE_FILE = ".lease"
WORKERS_DIRECTORY = ".workers"
STAGING_DIRECTORY = ".draft"
COMMITTED_DIRECTORY = ".ready"
ARCHIVE_DIRECTORY = "archive"
ARCHIVE_JOURNAL_FILE = ".archive.json"  # in COMMITTED_DIRECTORY
PARTIAL_SUFFIX = ".partial"

# Intermediate files that later commands reuse
TEMPLATE_FILE = "template.npz"
TEMPLATE_BACKUP_FILE = ".template.npz"
PLAN_FILE = "plan.npz"
REGISTRATIONS_DIRECTORY = "registrations"
SPECTRA_DIRECTORY = "spectra"
MESHES_DIRECTORY = "meshes"
JOBS_DIRECTORY = "jobs"
SUBMITTED_JOBS_FILE = "submitted.json"  # in JOBS_DIRECTORY

# `torchfos fit`
MODEL_FILE = "model.npz"
FIT_RESULT_FILE = "findings.npz"
METRICS_FILE = "metrics.json"
ENVIRONMENT_FILE = "environment.json"
STUDY_FILE = "study.yaml"
PREDICTIONS_FILE = "predictions.csv"
SUBJECT_PREDICTIONS_FILE = "subject_predictions.csv"
REGISTRATION_TABLE_FILE = "registration.csv"
REGIONS_FILE = "regions.csv"
DIRECTIONS_DIRECTORY = "directions"
REPORT_FILE = "report.html"
FIGURES_DIRECTORY = "figures"
TABLES_DIRECTORY = "tables"  # beside every REPORT_FILE

# `torchfos pca`, which also writes REPORT_FILE and its own tables and surfaces into its directory
PCA_DIRECTORY = "pca"
PCA_PROJECTED_FILE = "projected.csv"

# `torchfos export`, which also writes a mesh per subject and tables per block into its directory
EXPORT_DIRECTORY = "export"
EXPORT_FEATURES_FILE = "features.csv"
EXPORT_ARRAYS_FILE = "features.npz"

# `torchfos glm`, whose directory also has REGIONS_FILE and REPORT_FILE
GLM_DIRECTORY = "glm"
GLM_CLUSTERS_FILE = "clusters.csv"

# `torchfos compare`
COMPARISON_FILE = "comparison.csv"
COMPARISON_SPLITS_FILE = "comparison_splits.csv"
COMPARISON_FIGURE_FILE = "comparison.png"

# `torchfos divas`, which also writes REPORT_FILE and FIGURES_DIRECTORY
DIVAS_STUDY_FILE = "study.json"
DIVAS_RANKS_FILE = "ranks.csv"
DIVAS_BLOCKS_FILE = "blocks.csv"
DIVAS_VARIANCE_FRACTIONS_FILE = "shares.csv"
DIVAS_DIAGNOSTICS_FILE = "diagnostics.csv"
DIVAS_SCORES_FILE = "scores.csv"
DIVAS_SIGNIFICANT_TRAITS_FILE = "significant.csv"
DIVAS_AGREEMENT_FILE = "agreement.csv"
DIVAS_CORRELATIONS_FILE = "correlations.csv"
DIVAS_ASSOCIATIONS_FILE = "associations.csv"
DIVAS_WEIGHTS_FILE = "weights.csv"
DIVAS_ANNOTATIONS_FILE = "annotations.json"
DIVAS_DROPPED_FILE = "dropped.csv"
DIVAS_LOADINGS_DIRECTORY = "loadings"  # BLOCK.csv
DIVAS_JACKSTRAW_DIRECTORY = "jackstraw"  # BLOCK.csv
DIVAS_SURFACES_DIRECTORY = "surfaces"
DIVAS_VALIDATION_DIRECTORY = "validation"


def get_registration_filename(key: str) -> str:
    """Return the relative path of the registration with the hash `key`."""
    return f"{REGISTRATIONS_DIRECTORY}/{key}.npz"
