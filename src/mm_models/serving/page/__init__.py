"""The page for the browser, in Gradio. Its tabs make the same requests as clients of the API."""
