"""BAGEL: two weight sets, one attention, and rectified flow."""
