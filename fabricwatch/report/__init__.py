"""The HTML report: what is gathered while the input streams by, its pictures, and the page."""
