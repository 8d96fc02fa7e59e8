"""Experience: `lanes` steps environments, `stream` and `episodes` collect, `replay` keeps."""
