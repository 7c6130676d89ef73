"""`recover` and `recover_images`: check the request, build the stages, and run them."""
