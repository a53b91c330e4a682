"""What users are told: profiles of runs, and explanations of compiles."""
