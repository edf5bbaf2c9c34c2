"""Kyutai's Mimi: its networks, and the converter of its published weights."""
