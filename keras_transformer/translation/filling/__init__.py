"""Fills in the untranslated entries of a PO or XLIFF file."""
