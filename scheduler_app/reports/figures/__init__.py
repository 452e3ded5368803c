"""Plotly figures, drawn alike by the pages and by the HTML export.

Each module works out its traces and hands them to `style.figure`, where plotly builds and checks the figure.
"""
