def mark_step():
    """Operations run at once here, so nothing is ever pending."""
