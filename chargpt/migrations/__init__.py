"""What the stored work of earlier releases needs, to mean today what it meant then."""
