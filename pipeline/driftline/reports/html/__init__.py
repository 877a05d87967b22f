"""`driftline report`: one self-contained HTML page on a recipe's finished stages."""
