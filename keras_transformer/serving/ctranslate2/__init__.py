"""Export to CTranslate2, a C++ engine that runs Transformers of a few fixed forms."""
