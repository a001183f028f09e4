"""What a model keeps of each sequence between passes, and the pages that hold it."""
