"""Other tools' configs, and what each of their keys means here."""
