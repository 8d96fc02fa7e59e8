"""Files: run folders, checkpoints and their migrations, datasets, and users' tables."""
