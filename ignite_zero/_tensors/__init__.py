"""What a Parameter and its ``.grad`` become when their values are spread over the ranks."""
