"""What options add around each event. An observer changes no result of the program."""
