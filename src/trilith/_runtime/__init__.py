"""What every operation needs: devices, compilation, launches, the operator table and operand checks."""
