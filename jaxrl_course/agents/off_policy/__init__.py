"""Methods that learn action values while another policy explores."""
