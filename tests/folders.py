def write_files(folder, files):
    """Writes texts by their paths in `folder`, and returns that."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
