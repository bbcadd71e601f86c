"""What an audit finds in a set of images, from one description of each."""
