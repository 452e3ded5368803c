"""Tables, the text log, the Gantt, the summary and figures, for terminal, web and export alike."""
