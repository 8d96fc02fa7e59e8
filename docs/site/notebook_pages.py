"""Each notebook as a page, with the outputs that are saved in it."""

import base64

import nbformat


def pages(root):
    """Markdown and pictures, by their paths in the site."""
    found = {}
    for path in sorted(root.glob("notebooks/*.ipynb")):
        parts = []
        for cell in nbformat.read(path, 4).cells:
            if cell.cell_type == "markdown":
                parts.append(cell.source)
            elif "install" not in cell.metadata.get("tags", ()):
                parts.append(f"```python\n{cell.source}\n```")
            for output in cell.get("outputs", ()):
                shown = output.get("data") or {"text/plain": output.text}
                if "image/png" in shown:
                    picture = f"{path.stem}-{len(parts)}.png"
                    found[f"notebooks/{picture}"] = base64.b64decode(shown["image/png"])
                    parts.append(f"![What the code above draws]({picture})")
                else:
                    parts.append(f"```text\n{shown['text/plain'].rstrip()}\n```")
        found[f"notebooks/{path.name}.md"] = "\n\n".join(parts)
    return found
