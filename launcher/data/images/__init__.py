"""Images in rows: where they are, whether they open, and what the model's processor makes of them."""
