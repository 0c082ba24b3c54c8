"""One script for each page. Streamlit runs it from the top at every change."""
