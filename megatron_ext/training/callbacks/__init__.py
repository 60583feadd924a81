"""What happens around the steps of Megatron's loop, under either engine."""
