"""What each step of a run is, for one dataset or a mix; where a run stands; and the states that save that."""
