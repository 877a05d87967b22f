"""Finished work as people read it: tables, cards, transcripts and the HTML page."""
