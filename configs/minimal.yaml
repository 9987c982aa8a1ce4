# A minimal study. Paths are relative to this file.
subjects: participants.tsv      # One row per scan.
id: participant_id
label: {column: group, positive: AD}    # Add `negative` if there are more than two classes.

# {id} is a subject's id; any other column of the table works in braces too.
surfaces: surf/{id}.vtk         # Omit `maps` for shape alone.
maps:
  thickness: surf/{id}.thickness.txt

output: runs/minimal
