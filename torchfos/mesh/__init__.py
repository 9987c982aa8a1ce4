"""Triangle meshes: geometry, validation, finite elements, alignment and remeshing."""
