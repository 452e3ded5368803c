"""Everything that is shown of runs, for the terminal, the pages and exports alike. Imports run downwards.

exports/                  whole documents, for other programs
figures/  tables/  text/  the three ways to show something
money/                    costs, and projections from a dry run
run/                      the facts of one run
formats.py                how a number, a time or a stranger's text is written
"""
