# frozen_string_literal: true

Rails.application.routes.draw do
  root "pictures#index"
  resources :pictures, only: :create do
    post :cancel, on: :member
  end
  post "webhooks/denoised", to: "webhooks#create"
end
