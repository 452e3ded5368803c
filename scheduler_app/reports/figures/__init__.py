"""Plotly figures as plain dicts, drawn alike by the pages and by the HTML export."""

# Plotly's own bundle of scatter, bar and pie charts, a quarter of the full one. See docs/dashboard.md.
PLOTLY_SCRIPT = "plotly/plotly-basic-4.2.0.min.js"
HEADINGS_SCRIPT = "roundhouse/headings.js"
