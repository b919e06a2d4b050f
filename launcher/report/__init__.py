"""What is shown of a run: progress, `status` and `report.html`."""
