# frozen_string_literal: true

module Denoised
  VERSION = "0.1.0"
end
