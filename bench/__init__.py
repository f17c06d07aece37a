"""Times and checks the full-size model beside the operations that stock ComfyUI issues."""
