"""Answers from the audit log, laid out for people: as a notice, or as a spreadsheet."""
