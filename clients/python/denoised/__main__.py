from denoised._cli import main

main()
